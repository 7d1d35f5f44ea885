from anysize.inference.memory import MemoryLimitTooLowError

HopelessBudget = MemoryLimitTooLowError  # MOVED
