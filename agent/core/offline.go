package core

import (
	"context"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/pod/offline"
	"github.com/nodekit/nodekit/pod/store"
)

// addOfflineCache puts the cache between all parts and the API server. Without the option,
// it removes what an earlier agent cached, which has Secrets and would only grow stale.
func (b *Builder) addOfflineCache() (err error) {
	if !b.opts.OfflineRecovery || b.API == nil {
		b.OnStart(func(ctx context.Context) error {
			if err := offline.Erase(b.Config.RootDir); err != nil {
				logr.FromContextOrDiscard(ctx).Error(err, "Can't remove what was saved for offline recovery")
			}
			return nil
		})
		return nil
	}
	b.Offline, err = offline.New(b.Config.NodeName, b.Pods, b.API, offline.Options{
		RootDir:    b.Config.RootDir,
		Cipher:     b.opts.OfflineCipher,
		RecallNode: func(saved *v1.Node) { b.Node.Recall(saved) },
		Wake:       b.Control.Wake,
	})
	if err != nil {
		return err
	}
	b.API = b.Offline.Config()
	b.OnStart(b.Offline.Load)
	return nil
}

// comesBack is lifecycle.Options.ComesBack.
func (b *Builder) comesBack(pod *v1.Pod, reason string) bool {
	return b.Offline != nil && offline.ComesBack(pod, reason)
}

// knownPods returns the store for parts that wait to know all pods, and delete nothing.
func (b *Builder) knownPods() knownPods { return knownPods{b.Pods, b.Offline != nil} }

type knownPods struct {
	*store.Store
	// recalls means that recalled pods may stand in for the API server's list.
	recalls bool
}

func (p knownPods) AllSynced() <-chan struct{} {
	if p.recalls {
		return p.MayStart("")
	}
	return p.Store.AllSynced()
}
