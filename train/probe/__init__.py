"""`probe`: the linear model that every other one has to beat."""
