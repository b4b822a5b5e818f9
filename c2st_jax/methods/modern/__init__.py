"""The tests that the field compares itself with. Each is one file, and uses nothing but the public kit."""
