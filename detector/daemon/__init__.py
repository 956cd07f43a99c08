"""The service that runs on a box: detection, reporting, delivery, monitoring and remote control."""
