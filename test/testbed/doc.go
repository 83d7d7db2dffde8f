// Package testbed runs real clusters for tests: etcd, kube-apiserver, containerd and a node agent,
// in private namespaces that leave nothing on the host.
//
// It needs root, and the programs that "make tools" puts in .tools. A missing program fails a test;
// it never skips one. Tests that use it carry the build tag e2e.
//
// # Writing a test
//
// A package hands its tests to [Main]:
//
//	func TestMain(m *testing.M) { testbed.Main(m) }
//
// Most tests run in parallel on the package's [SharedNode], each in a namespace of its own:
//
//	func TestFailedContainerRestarts(t *testing.T) {
//		t.Parallel()
//		pod := testbed.SharedNode(t).CreatePod(t, testbed.NewPod("crash", testbed.Shell("main", "exit 1")))
//		pod.WaitContainer(t, "main", "restarted", func(s v1.ContainerStatus) bool { return s.RestartCount > 0 })
//	}
//
// A [Pod] records every version of the object, so [Pod.History] can show that something never
// happened. Waits take as long as a loaded machine needs (see [Patience]); use [Eventually] for
// whatever is not a pod, and never sleep. When a test fails, it prints its pods' histories and
// events and what the agent logged about them, and all logs are kept in .run. Package check, below
// this one, has the common assertions.
//
// # Breaking things
//
// A test that configures, stops or kills something needs one of its own, which goes when the test ends:
//
//	node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{}) // node.KillAgent, node.Runtime.Stop
//	cluster := testbed.NewCluster(t, testbed.ClusterOptions{})         // cluster.StopAPIServer
//	node := testbed.NewStandaloneNode(t, testbed.NodeOptions{})        // no API server at all
//	runtime := testbed.NewRuntime(t, testbed.Containerd16)             // no agent either
//
// The shared cluster has no scheduler or controller manager; see [ClusterOptions].
//
// # Proving an expectation
//
// The agent is examples/nodeagent, built on first use. With NODEKIT_AGENT=kubelet the same tests
// run against the stock kubelet, which shows that they expect the right thing. Where nodekit differs
// on purpose, a test says why with [DiffersFromKubelet]. NODEKIT_AGENT may also be the absolute path of
// any agent that takes the kubelet's flags, and NODEKIT_CONTAINERD=1.6 makes that the default runtime.
//
// # CSI drivers
//
// [StartLoopDriver] runs examples/csidriver on a node, with the real node-driver-registrar. For another
// driver, use [Node.StartDaemon] and [Node.StartRegistrar]. The bed has stand-ins for the other sidecars:
// [Cluster.StartAttacher], [LoopDriver.StartProvisioner] and [LoopDriver.StartResizer].
//
// # Cgroup v2, systemd and NUMA
//
// Tests that need them go in test/vm, which runs in emulated machines: see [MainInGuest] and
// [MainInNUMAGuest]. So does a real power cut: see [MainWithPowerCut].
//
// # Images and the network
//
// Nothing outside the bed can be reached, and no name resolves. Every runtime has [BusyboxImage] and
// [OtherBusyboxImage]. Describe further ones with [Image], and load them with [Runtime.Import] or serve
// them from a [Registry].
//
// Each node has a network namespace of its own, so host ports do not clash. Tests, API servers, nodes
// and pods all reach each other by IP address; [Listen] gives a test's own server one. There is no
// kube-proxy, but the "kubernetes" Service works, because the API server listens on its address.
// Nodes share the test's mount namespace, so tests can look into [Node.RootDir].
package testbed
