"""One pass over a tensor's values, and the tests that tell how they were drawn."""
