"""What reinforcement learning needs beside its loss.

episodes      what a model wrote after a prompt, as ids and as messages (tool_calls)
tool_use      episodes of several turns, with the tools of a user's class (environment, chat)
rewards       what an episode earns (built_in, answers, functions)
calling       the user's functions, side by side and within a time limit
"""
