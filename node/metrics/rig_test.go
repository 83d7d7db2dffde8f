package metrics_test

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/criclient"
	"github.com/nodekit/nodekit/criclient/critest"
	"github.com/nodekit/nodekit/node/metrics"
	"github.com/nodekit/nodekit/pod/criruntime"
	"github.com/nodekit/nodekit/pod/image"
	"github.com/nodekit/nodekit/pod/lifecycle"
	"github.com/nodekit/nodekit/pod/store"
	"github.com/nodekit/nodekit/status"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// rig is an observed node on a fake runtime and a fake clock.
type rig struct {
	*testing.T
	cri      *critest.Runtime
	pods     *store.Store
	metrics  *metrics.Metrics
	registry *prometheus.Registry
	stop     func()
}

func withRig(t *testing.T, opts critest.Options, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, cri: critest.Start(opts), stop: func() {}}
		defer r.cri.Close()
		defer func() { r.stop() }()
		test(r)
	})
}

// start starts an agent that wants these pods, in place of any other.
func (r *rig) start(pods []*v1.Pod, hooks ...nodekit.Hook) {
	r.stop()
	r.pods = store.New(nodekit.SourceAPI)
	r.metrics, r.registry = metrics.New(r.pods), prometheus.NewPedanticRegistry()
	r.registry.MustRegister(r.metrics)
	for _, pod := range pods {
		r.pods.Put(nodekit.SourceAPI, pod)
	}
	r.pods.MarkSynced(nodekit.SourceAPI)

	client, err := criclient.New("unix:///cri.sock", criclient.Options{Dial: r.cri.Dial, Observer: r.metrics, OnEvent: r.metrics.EventArrived})
	check.Must(r, err)
	dir := r.TempDir()
	runtime, err := criruntime.New(client, criruntime.Options{
		RootDir: filepath.Join(dir, "root"), PodLogsDir: filepath.Join(dir, "pods"), LogLinksDir: filepath.Join(dir, "links"), Observer: r.metrics,
	})
	check.Must(r, err)
	images, err := image.New("node", client, image.Options{OnPull: r.metrics.ImagePulled})
	check.Must(r, err)
	statuses, err := status.New(nil, status.Options{Store: r.pods})
	check.Must(r, err)
	manager, err := lifecycle.New(r.pods, runtime, statuses, lifecycle.Options{Hooks: append(hooks, runtime, images), Observer: r.metrics})
	check.Must(r, err)

	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	running.Go(func() { check.Must(r, manager.Run(ctx)) })
	r.stop = func() {
		cancel()
		running.Wait()
		client.Close()
	}
	advance(time.Second)
}

func advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func newPod(name string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name), CreationTimestamp: metav1.Now()},
		Spec: v1.PodSpec{
			RestartPolicy:                 v1.RestartPolicyAlways,
			TerminationGracePeriodSeconds: new(int64(5)),
			Containers:                    []v1.Container{{Name: "main", Image: "app:1", ImagePullPolicy: v1.PullIfNotPresent}},
		},
	}
}

// page is a scrape. Its keys are like name{a=1,b=2}, or the bare name.
type page map[string]*dto.Metric

func scrape(t *testing.T, from prometheus.Gatherer) page {
	t.Helper()
	families, err := from.Gather()
	check.Must(t, err)
	p := page{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			var labels []string
			for _, label := range metric.GetLabel() {
				labels = append(labels, label.GetName()+"="+label.GetValue())
			}
			p[strings.TrimSuffix(fmt.Sprintf("%s{%s}", family.GetName(), strings.Join(labels, ",")), "{}")] = metric
		}
	}
	return p
}

// absent is the value of a series that is not there.
const absent = -1

// value is a histogram's count or, if the key ends in " sum", its sum.
func (p page) value(key string) float64 {
	key, wantsSum := strings.CutSuffix(key, " sum")
	switch m := p[key]; {
	case m == nil:
		return absent
	case wantsSum:
		return m.GetHistogram().GetSampleSum()
	default:
		return m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
	}
}

func expect(t *testing.T, from prometheus.Gatherer, want map[string]float64) {
	t.Helper()
	p := scrape(t, from)
	for key, value := range want {
		if got := p.value(key); got != value {
			t.Errorf("%s is %v, want %v", key, got, value)
		}
	}
}

func (r *rig) expect(want map[string]float64) {
	r.Helper()
	expect(r.T, r.registry, want)
}
