"""The code that runs beside PyTorch, Paddle or TensorFlow, which may be in another interpreter.

So it imports nothing but its framework, NumPy, and those modules of ours that need no more.
"""
