"""From settings to a warm runner: the plan, the memory budget, the weights and the graphs."""
