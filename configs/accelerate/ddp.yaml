# A whole model in each process. With no GPU, `--num_processes 2` gives two CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # The trainer sets precision itself, from model.precision.
