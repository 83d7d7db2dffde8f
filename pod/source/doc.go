// Package source fills a store with the pods that a node should run: those
// that the API server has bound to it, and static pods from manifest files or a URL.
//
//	pods := store.New(nodekit.SourceAPI, nodekit.SourceFile)
//	sources, err := source.New(nodeName, pods, source.Options{
//		Client: clientset.CoreV1(), ManifestPath: "/etc/kubernetes/manifests", RootDir: "/var/lib/kubelet",
//	})
//	go sources.Run(ctx)
//
// The two halves are independent. Static pods start, change and end while the
// API server is away, which is what lets the API server be one of them. Each watch of
// that server follows a list of its own, so a restore of etcd from a backup is noticed.
//
// # Manifests
//
// A manifest is YAML or JSON, of at most 10 MiB and 1,000 pods. Each of its documents
// is a v1 Pod, or a List or PodList of them. Each pod gets the API
// server's defaults and is validated. It may not refer to other API objects,
// such as Secrets. Unknown fields and repeated keys are reported, and ignored
// as the API server ignores them. The pod is named
// <name>-<node>. Unless it sets a UID, the UID is a hash of its data and the node's
// name: any change makes a new pod, but comments, layout, encoding, the file's name
// and its other pods don't count. Nor does the release of nodekit. With a [Takeover],
// a pod that another agent has started keeps the UID that it has.
//
// Every file of the directory is a manifest, whatever its extension, but for
// hidden files and those named as backups or swap files (pod.yaml~, #pod.yaml#,
// pod.yaml.bak and the like). Symbolic links are followed; subdirectories aren't.
// A [Takeover] makes exceptions for the pods that a kubelet has left running.
//
// A slip with a file never costs a running pod:
//
//   - While a file is unreadable or invalid, its last good content stays in force.
//     One invalid or repeated pod makes the whole file invalid. With
//     [Options.RootDir], that holds across restarts.
//   - A change counts once the file has been still for a quarter of a second and
//     no process has it open for writing.
//   - What looks like the first part of the old content must be still for ten
//     seconds, and is refused if it breaks off within a line. Content that lacks
//     one of the file's pods waits as long, unless it renames the only one. If the
//     Source starts with such a file, the files sync only after that wait.
//   - If two files name one pod, the file that had it first keeps it. If both
//     are new, the one with the shorter name gets it. The other file's remaining
//     pods run. But a change that drops a pod and asks for one that is taken is
//     refused whole.
//   - An editor may rename the file to a backup and write it anew. A file that is
//     deleted or moved away and then put back unchanged does restart its pods.
//   - The whole directory may be replaced, or be missing for 20 seconds.
//
// # The URL
//
// What [Options.ManifestURL] serves is treated as one more file, which loses to the
// others a pod that is new in both. An answer must have the status 200 and be complete
// within ten seconds. An empty body means no pods. An answer that lacks a pod, or looks
// like the first part of the last one, counts only if the URL still says so ten seconds
// later. A redirect to another host or port is followed without the headers and the
// login, and one from https to http is refused.
//
// If the URL's first answer after a restart is bad or missing, the saved one stands in.
// [nodekit.SourceHTTP] then syncs unless a pod of that source runs which the saved answer
// lacks, as after a kubelet. Such a pod is left alone until the URL gives a good answer,
// or a file describes a pod of its name.
//
// # Mirror pods
//
// Each static pod in the store, whichever source put it there, gets a mirror in
// the API server, which becomes the APICopy of its snapshot. A mirror is never
// run. It is replaced if it is deleted or out of date, and deleted when the store
// forgets the pod. Mirrors left by an earlier agent are in the store by the time
// that all sources have synced; those of no pod are deleted only after that.
package source
