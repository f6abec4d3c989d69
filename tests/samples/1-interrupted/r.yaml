stages:
  sweep:
    matrix: {i: {range: [1, 30]}}
    retries: 1
    run: |
      test "$OUTLAST_NODE" != n2
      sleep 2
      test "$i" != 7 || { echo "seven is unlucky"; exit 3; }
    allow_failure: true
  pair:
    resources: {nodes: 2}
    run: echo "rank $NODE_RANK of $NNODES"; test "$NODE_RANK.$OUTLAST_ATTEMPT" != 1.1
    retries: 3
  train:
    needs: [pair]
    no_overlap: true
    checkpoint: {signal: USR1}
    run: echo step >> "$OUTLAST_TASK_DIR/steps"; mark training; await go
  last:
    needs: [train]
    run: mark done
