"""Which rows are worth keeping close: access probabilities, cache strategies and the planner of fetches."""
