"""The back ends that `compile(dense=...)` can name. The command's help reads this, so it imports no torch."""

# Compiled files hold these names.
BACKENDS = {
    "native": "recexport.backends.native.executable:NativeExecutable",
    "inductor": "recexport.backends.aoti.stage:InductorStage",
    "tensorrt": "recexport.backends.tensorrt.stage:TensorRTStage",
}
