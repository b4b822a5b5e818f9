"""Which columns differ between two samples, and how. It describes the data, whatever test was run on them.

Evidence here is about -log of a p-value, less the log of how many such places were searched. It only orders the
columns, and is never reported as a test.
"""
