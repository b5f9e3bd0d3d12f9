"""The web console, in which a steward reviews and decides proposals without a terminal."""
