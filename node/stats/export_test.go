package stats

import (
	"context"
	"math"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// ObserveWalks watches the summary's walks. It calls hold before each one in the
// background, and count after each one of either kind.
func (p *Provider) ObserveWalks(hold func(context.Context), count func(inBackground bool, files int)) {
	p.walks.walk = func(ctx context.Context, dir string, limit int) (*statsapi.FsStats, int, error) {
		inBackground := limit == math.MaxInt
		if inBackground {
			hold(ctx)
		}
		stats, visited, err := walkDirectory(ctx, dir, limit)
		count(inBackground, visited)
		return stats, visited, err
	}
}

// BeforeStatfs has a function called before a filesystem is asked whether it answers, and how full it is.
func (p *Provider) BeforeStatfs(f func(path string)) {
	statfs := p.statfs
	p.statfs = func(path string) (*statsapi.FsStats, error) {
		f(path)
		return statfs(path)
	}
}

// BeforeWalks has a function called before each of the summary's walks.
func (p *Provider) BeforeWalks(f func(dir string, inBackground bool)) {
	p.walks.walk = func(ctx context.Context, dir string, limit int) (*statsapi.FsStats, int, error) {
		f(dir, limit == math.MaxInt)
		return walkDirectory(ctx, dir, limit)
	}
}
