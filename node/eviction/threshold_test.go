package eviction

import (
	"math"
	"math/big"
	"testing"
	"time"
)

// For any threshold that New accepts and any figures, an alarm agrees with exact arithmetic.
func FuzzAlarm(f *testing.F) {
	f.Add(int64(100), float32(0), int64(0), float32(0), uint64(99), uint64(1000))
	f.Add(int64(100), float32(0), int64(7), float32(0), uint64(100), uint64(1000))
	f.Add(int64(0), float32(0.1), int64(0), float32(0.5), uint64(599), uint64(1000))
	f.Add(int64(1<<60), float32(1), int64(1<<60), float32(1), uint64(math.MaxUint64), uint64(math.MaxUint64))
	f.Add(int64(math.MaxInt64), float32(1), int64(1), float32(math.NaN()), uint64(0), uint64(1))
	f.Add(int64(1), float32(0), int64(0), float32(0), uint64(0), uint64(0))
	f.Fuzz(func(t *testing.T, amount int64, fraction float32, moreAmount int64, moreFraction float32, available, capacity uint64) {
		threshold := Threshold{Signal: NodeFSAvailable, Level: Level{amount, fraction}, MinReclaim: Level{moreAmount, moreFraction}}
		if threshold.validate() != nil {
			return
		}
		values := readings{}
		values.add(threshold.Signal, &available, &capacity)
		r, read := values[threshold.Signal]
		exact := func(l Level) *big.Int {
			share, _ := big.NewFloat(float64(r.capacity) * float64(l.Fraction)).Int(nil)
			return share.Add(share, big.NewInt(l.Amount))
		}
		level := exact(threshold.Level)
		for _, acting := range []bool{false, true} {
			if acting {
				level.Add(level, exact(threshold.MinReclaim))
			}
			due := alarms{{Threshold: threshold, due: acting}}.update(values, time.Unix(1, 0))
			equal(t, "due", due != nil, read && big.NewInt(r.available).Cmp(level) < 0)
		}
	})
}
