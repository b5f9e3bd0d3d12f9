"""The one operation: ask every site one query, and add up the answers."""
