"""Small models with injected faults, checked by this library and by Dynamo's `same`."""
