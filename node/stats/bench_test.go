package stats_test

import (
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/node/stats"
	"github.com/nodekit/nodekit/prober"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// BenchmarkScrape serves 110 pods as node/server does. Its cgroups are ordinary files,
// which are cheaper to read than the kernel's.
func BenchmarkScrape(b *testing.B) {
	for _, l := range []layout{v1Cgroupfs, v2Systemd} {
		m := newMachine(b, l)
		var probes []prober.Stats
		for i := range 110 {
			pod, _ := m.addUsualPod(fmt.Sprint("web-", i), types.UID(fmt.Sprintf("%.18x", sha256.Sum256([]byte{byte(i)}))))
			for _, kind := range []prober.Kind{prober.Liveness, prober.Readiness} {
				probe := prober.Stats{Namespace: "ns", Pod: pod.Name, PodUID: pod.UID, Container: "main", Kind: kind, Passed: 9, Buckets: map[float64]uint64{}}
				for _, bound := range prometheus.DefBuckets {
					probe.Buckets[bound] = 9
				}
				probes = append(probes, probe)
			}
		}
		for name, collector := range map[string]prometheus.Collector{
			"cadvisor": m.ContainerMetrics(), "resource": m.ResourceMetrics(), "probes": stats.ProbeMetrics(slices.Values(probes)),
		} {
			b.Run(l.name+"/"+name, func(b *testing.B) {
				compressor, err := gzip.NewWriterLevel(nil, gzip.BestSpeed)
				check.Must(b, err)
				b.ReportAllocs()
				for b.Loop() {
					compressor.Reset(io.Discard)
					check.Must(b, collector.(server.TextCollector).CollectText(compressor))
					check.Must(b, compressor.Close())
				}
			})
		}
	}
}

func BenchmarkSummaryWithALargeVolume(b *testing.B) {
	for _, files := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint(files, " files"), func(b *testing.B) {
			m := newMachine(b, v2Systemd)
			m.addPod("web", "uid", emptyDir("big", ""))
			m.fill(emptyDirs+"/big", files)
			for len(m.summary("").Pods[0].VolumeStats) == 0 { // The first walk would share the CPU.
				time.Sleep(10 * time.Millisecond)
			}
			for b.Loop() {
				m.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/stats/summary", nil))
			}
		})
	}
}
