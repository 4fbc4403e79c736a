"""Training.

run          a run from beginning to end
assemble     its model, ready for the first step (memory, estimate)
loop         the one loop (schedule, held_out, quiz, stopping)
learner      a step's rows through the model, a micro-batch at a time (scorer, graphs)
checkpoints  what is saved on the way; `final`, a result: what is saved at the end and at the best evaluation
reopen       a result or a checkpoint, for the commands that use a run

This module imports no torch, so that the launcher starts its processes at once.
"""
