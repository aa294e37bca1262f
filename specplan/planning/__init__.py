"""The questions that users ask, answered from the cost model."""
