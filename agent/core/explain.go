package core

import "github.com/nodekit/nodekit/node/explain"

// addExplainer asks each part that can keep a pod waiting.
func (b *Builder) addExplainer() (err error) {
	options := explain.Options{Secrets: b.Objects.SecretValues}
	if !b.opts.NoLocalSockets {
		options.Socket = explain.SocketPath(b.Config.RootDir)
	}
	if b.Explainer, err = explain.New(b.Config.NodeName, b.Pods, options); err != nil {
		return err
	}
	b.Explainer.AddWaits(b.Control.Waits)
	b.Explainer.AddWaits(b.Prober.Waits)
	b.Explainer.AddWaits(b.statuses.Waits)
	b.Explainer.AddWaits(b.Sources.Waits)
	b.Explainer.AddTroubles(b.Node.Troubles)
	b.Explainer.AddTroubles(b.Sources.Troubles)
	b.Explainer.AddTroubles(b.healthTroubles)
	if b.Offline != nil {
		b.Explainer.AddTroubles(b.Offline.Troubles)
	}
	b.Observers.Add(b.Explainer)
	b.components = append(b.components, b.Explainer)
	return nil
}
