"""The ``initaudit`` command."""
