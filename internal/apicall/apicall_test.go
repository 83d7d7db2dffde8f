package apicall

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nodekit/nodekit/internal/background"
)

func TestTimeoutFollowsTheServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		timeout := Timeout{Least: 7 * time.Second}
		var took []time.Duration
		for _, needs := range []int{30, 30, 30, 30, 30, 1, 99, 99, 99, 99, 99} {
			began := time.Now()
			_ = timeout.Do(t.Context(), func(ctx context.Context) error { return background.Sleep(ctx, time.Duration(needs)*time.Second) })
			took = append(took, time.Since(began)/time.Second)
		}
		if want := []time.Duration{7, 14, 28, 30, 30, 1, 7, 14, 28, 35, 7}; !slices.Equal(took, want) {
			t.Errorf("the requests took %d seconds, want %d", took, want)
		}
	})
}
