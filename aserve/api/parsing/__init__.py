"""From a request's JSON to checked values, in the parts that the dialects share."""
