def libneuronpjrt_path():
    return "/nonexistent/libneuronpjrt.so"
