"""What the tests of shared gpus share between layers."""

NOTE = 'mark "on $CUDA_VISIBLE_DEVICES with $OUTLAST_GPUS"'
