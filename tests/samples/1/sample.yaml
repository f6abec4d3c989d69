stages:
  sweep:
    matrix: {x: [1, 2, 3, 4]}
    retries: 1
    run: |
      test "$x.$OUTLAST_ATTEMPT" != 2.1
      test "$x" != 3 -o -e mended || { echo "no luck for $x"; exit 4; }
  parts:
    shards: {count: 2}
    run: |
      echo "$OUTLAST_SHARD" > "$OUTLAST_OUTPUT"
      echo '{"rows": 2}' >> "$OUTLAST_METRICS"
  last:
    needs: [sweep, parts]
    run: wc -l < "$OUTLAST_NEEDS"
