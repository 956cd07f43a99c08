"""The carriages: their health, gaps in their alerts, and remote management of their boxes."""
