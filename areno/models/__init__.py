"""From a checkpoint as published to a model that trains, and from a run to the model that it trained."""
