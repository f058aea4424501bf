"""The type of one row of the results table."""

# Value by column name. A missing number is None, and missing text is empty.
Columns = dict[str, float | str | None]
