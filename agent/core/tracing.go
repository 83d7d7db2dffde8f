package core

import (
	"k8s.io/utils/ptr"

	"github.com/nodekit/nodekit/node/tracing"
)

// addTracing sends spans to a collector. Without the setting, it adds nothing at all.
func (b *Builder) addTracing() (err error) {
	settings := b.Config.Tracing
	if settings == nil {
		return nil
	}
	b.tracer, err = tracing.New(b.Config.NodeName, tracing.Options{
		Endpoint:               ptr.Deref(settings.Endpoint, ""),
		SamplingRatePerMillion: ptr.Deref(settings.SamplingRatePerMillion, 0),
	})
	if err != nil {
		return err
	}
	b.Observers.Add(b.tracer)
	b.AddComponent(b.tracer)
	return nil
}
