"""The autotuner: a search of the schedule space that measures its candidates."""
