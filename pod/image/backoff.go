package image

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/backoff"
)

var pullBackOff = backoff.Policy{Initial: 10 * time.Second, Max: 5 * time.Minute}

// backOffs spaces out each pod's failing pulls of each image. One pod's bad
// credentials thus never delay another. The zero value is ready for use.
type backOffs struct {
	mu   sync.Mutex
	pods map[types.UID]map[string]backOff
}

type backOff struct {
	delay    time.Duration
	until    time.Time
	cause    *nodekit.WaitError
	reported bool
}

// remaining returns the time until the pod may pull the image, the failure that
// it waits because of, and whether this is the first call since that.
func (b *backOffs) remaining(pod types.UID, image string) (wait time.Duration, cause *nodekit.WaitError, first bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	entry, ok := b.pods[pod][image]
	if !ok {
		return 0, nil, false
	}
	first, entry.reported = !entry.reported, true
	b.pods[pod][image] = entry
	return time.Until(entry.until), entry.cause, first
}

// failed returns when the pod may pull the image again.
func (b *backOffs) failed(pod types.UID, image string, cause *nodekit.WaitError) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	last := b.pods[pod][image]
	if time.Now().Before(last.until) {
		return last.until // Another container of the pod has counted this failure.
	}
	if b.pods == nil {
		b.pods = map[types.UID]map[string]backOff{}
	}
	if b.pods[pod] == nil {
		b.pods[pod] = map[string]backOff{}
	}
	delay := pullBackOff.Next(last.delay)
	b.pods[pod][image] = backOff{delay: delay, until: time.Now().Add(delay), cause: cause}
	return b.pods[pod][image].until
}

func (b *backOffs) succeeded(pod types.UID, image string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.pods[pod], image)
}

func (b *backOffs) forget(pod types.UID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.pods, pod)
}
