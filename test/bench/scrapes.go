package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"
)

const (
	scrapeInterval = 15 * time.Second
	// commonPeriod holds a whole number of scrapes and of probes.
	commonPeriod = 30 * time.Second

	prometheusAccepts = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.6,application/openmetrics-text;version=0.0.1;q=0.5," +
		"text/plain;version=1.0.0;escaping=allow-utf-8;q=0.4,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
)

// measureScrapes measures the crowd's steady state while Prometheus and metrics-server watch it.
func measureScrapes(t *run, agent contender) results {
	node := newCrowdNode(t)
	// Without this, the kubelet's cAdvisor would not know which cgroups are containers.
	node.Flags = append(node.Flags, "--containerd="+strings.TrimPrefix(node.Runtime.Endpoint, "unix://"))
	agent.start(node, t)
	node.WaitReady(t)
	c := newClient(t, node)
	c.startCrowd()

	ctx, stop := context.WithCancel(context.Background())
	var scrapers sync.WaitGroup
	defer scrapers.Wait()
	defer stop()
	paths := strings.Split(*scraped, ",")
	https := node.HTTPClient(t, "admin", "system:masters")
	// Prometheus spreads its targets over the interval. metrics-server takes the last turn.
	turn := scrapeInterval / time.Duration(len(paths)+1)
	for _, path := range paths {
		scrapers.Go(func() { c.keepScraping(ctx, https, path, prometheusAccepts) })
		time.Sleep(turn)
	}
	scrapers.Go(func() { c.keepScraping(ctx, https, "/metrics/resource", "") })
	time.Sleep(turn / 2)

	period := max(steadyTime.Round(commonPeriod), commonPeriod)
	used := millicores(t, period, node.AgentPID(), node.Runtime.PID())
	r := results{scrapedCPU: used[0], scrapedRuntimeCPU: used[1]}
	r[scrapedRSS], r[scrapedAnonymous] = memory(t, node.AgentPID())
	if agent.profileDir != "" {
		c.saveProfile(agent.profileDir, "scraped", fmt.Sprint("profile?seconds=", int(period.Seconds())))
		c.saveProfile(agent.profileDir, "scraped-heap", "heap?gc=1")
	}
	for _, path := range paths {
		for line := range strings.Lines(string(c.scrape(https, path, nil))) {
			if !strings.HasPrefix(line, "#") {
				r[scrapedSeries]++
			}
		}
	}
	return r
}

func (c client) keepScraping(ctx context.Context, https *http.Client, path, accept string) {
	// With the encoding named here, the client leaves the body compressed.
	header := http.Header{"Accept-Encoding": {"gzip"}}
	if accept != "" {
		header.Set("Accept", accept)
	}
	for ticks := time.Tick(scrapeInterval); ; {
		c.scrape(https, path, header)
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

func (c client) scrape(https *http.Client, path string, header http.Header) []byte {
	request, err := http.NewRequest(http.MethodGet, c.node.URL()+path, nil)
	c.must(err)
	if header != nil {
		request.Header = header
	}
	response, err := https.Do(request)
	c.must(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	c.must(err)
	if response.StatusCode != http.StatusOK {
		c.Fatalf("%s answered %s", path, response.Status)
	}
	return body
}
