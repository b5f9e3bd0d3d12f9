"""Message transport to simulated clients. Only this and `deploy` use Flower's non-public API."""
