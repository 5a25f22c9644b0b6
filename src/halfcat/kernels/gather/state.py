"""The numbers and structs that Python and the compiled gather share."""

# What a column makes of its source's rows. All but ROWS are for ragged rows.
ROWS = 0
PADDED = 1
MASK = 2  # 1 for each value and 0 for each place of padding
VALUES = 3  # the rows end to end
PACKED = 4  # the same, as a batch of one sequence
LABELS = 5  # the same, with the fill in place of each row's first value
POSITIONS = 6  # of each packed value within its row
BOUNDS = 7  # 0, and where each packed row that is not empty ends
LONGEST = 8  # the greatest length, as a Python int
