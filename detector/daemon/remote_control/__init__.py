"""Reconfigures a running box from the control room's desired state and from reloads of its configuration file."""
