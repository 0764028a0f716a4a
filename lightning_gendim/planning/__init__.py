"""A recorded batch to a plan: the layers, their axes, and what the step scores.

Start at `planner.make_plan`, which turns a `Survey` of the first batch into a `Plan`.
"""
