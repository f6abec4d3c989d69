# Which codec and level should you use? This measures them all on Python's own standard library.
stages:
  measure:
    matrix:
      codec: [zlib, bz2, lzma]
      level: {range: [1, 9]}
    resources: {time: 5m}
    run: python3 measure.py "$codec" "$level" >> "$OUTLAST_METRICS"
  best:
    needs: [measure]
    run: python3 best.py < "$OUTLAST_NEEDS"
