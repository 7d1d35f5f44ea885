from anysize.io.memory import ByteCache as ByteCache  # MOVED
