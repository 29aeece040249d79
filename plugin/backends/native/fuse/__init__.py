"""The fuse stage of the native engine: passes that choose its kernels."""
