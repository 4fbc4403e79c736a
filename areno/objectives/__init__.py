"""What a run minimises. Each method has one `Objective`, and all of them go through the same loop."""
