"""A complete MetaSchedule strategy that imports nothing else of ours. It is what goes upstream.

The rest of `search` extends its classes. `upstream/make_patch.py` joins its modules into one, so no
two of them may define the same name.
"""
