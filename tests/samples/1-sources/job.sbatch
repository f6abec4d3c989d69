#!/bin/bash
#SBATCH --time=1
mark ran; echo "$SIZE"
