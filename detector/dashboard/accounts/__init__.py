"""Personal accounts, tokens and sessions."""
