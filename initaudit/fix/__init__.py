"""Plans a repair: named schemes, and the rounds of auditing and mending."""
