"""Delivers messages to the broker: the outbox, the journal and the publisher."""
