stages:
  train:
    matrix: {n: [1, 2]}
    run: mark ran; python train.py "$SIZE"
  count:
    matrix: {n: [1, 2]}
    inputs: [data/$n.txt]
    run: mark ran; wc -l data/$n.txt
