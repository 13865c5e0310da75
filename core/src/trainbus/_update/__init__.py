"""One update of the parameters: clearing gradients, the backward pass and the step."""
