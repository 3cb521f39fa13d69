"""A task → its result, in the process that holds the device."""
