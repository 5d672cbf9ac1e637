// An order of the nodes that puts neighbours near each other, so that gathers hit the cache.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "edges.h"
#include "interruption.h"

namespace bifurdgl::cpu {

// Rabbit order (Arai et al. 2016): from the lowest degree up, each node joins the neighbouring
// community that gains the most modularity, and the tree of those joins is read depth first.
class Communities {
 public:
  Communities(const int32_t* rowptr, const int32_t* col, int32_t nodes, Interruption& interruption)
      : rowptr(rowptr),
        col(col),
        entries(rowptr[nodes]),
        allowance(4 * entries),
        node(nodes),
        inherited(nodes) {
    std::vector<int32_t> by_degree(nodes);
    for (int32_t u = 0; u < nodes; ++u) {
      node[u].leader = by_degree[u] = u;
      node[u].degree = rowptr[u + 1] - rowptr[u];
    }
    std::stable_sort(by_degree.begin(), by_degree.end(),
                     [&](int32_t a, int32_t b) { return node[a].degree < node[b].degree; });
    for (int32_t i = 0; i < nodes && !interruption.came_by(i); ++i) {
      visit(by_degree[i]);
      if (i % 1024 == 0) interruption.poll(i);
    }
  }

  void write_order(int32_t* order) const {
    for (std::vector<int32_t> pending = roots; !pending.empty();) {
      const int32_t u = *order++ = pending.back();
      pending.pop_back();
      for (int32_t v = node[u].child; v >= 0; v = node[v].sibling) pending.push_back(v);
    }
  }

 private:
  struct Node {
    int32_t leader, degree;
    int32_t links = 0;  // to the node being visited
    int32_t child = -1, sibling = -1;
    bool visited = false;
  };

  int32_t community_of(int32_t u) {
    while (node[u].leader != u) u = node[u].leader = node[node[u].leader].leader;
    return u;
  }

  void count_links(int32_t u, int32_t neighbour, int32_t links) {
    const int32_t v = community_of(neighbour);
    if (v == u) return;
    if (node[v].links == 0) linked.push_back(v);
    node[v].links += links;
  }

  void visit(int32_t u) {
    node[u].visited = true;
    for (int32_t entry = rowptr[u]; entry < rowptr[u + 1]; ++entry) count_links(u, col[entry], 1);
    for (const auto& [v, links] : std::exchange(inherited[u], {})) count_links(u, v, links);
    int32_t best = -1;
    double most = 0;
    for (const int32_t v : linked) {
      const double gain = node[v].links - double(node[u].degree) * node[v].degree / entries;
      if (gain > most) most = gain, best = v;
    }
    best < 0 ? roots.push_back(u) : join(u, best);
    for (const int32_t v : linked) node[v].links = 0;
    linked.clear();
  }

  void join(int32_t u, int32_t leader) {
    node[u].leader = leader;
    node[u].sibling = std::exchange(node[leader].child, u);
    node[leader].degree += node[u].degree;
    // A chain of joins could pass the same links on quadratically often, hence the allowance.
    if (node[leader].visited || (allowance -= linked.size()) < 0) return;
    for (const int32_t v : linked) {
      if (v != leader) inherited[leader].emplace_back(v, node[v].links);
    }
  }

  const int32_t *const rowptr, *const col;
  const int64_t entries;
  int64_t allowance;
  std::vector<Node> node;
  std::vector<std::vector<std::pair<int32_t, int32_t>>> inherited;  // members' (neighbour, links)
  std::vector<int32_t> linked, roots;
};

// Whether nearly all neighbours are close enough to share a cache, or in a small graph a thread.
inline bool is_local(const int32_t* rowptr, const int32_t* col, int32_t nodes) {
  const int32_t reach = std::min(2048, nodes / 8);
  int64_t distant = 0;
  for (int32_t u = 0; u < nodes; ++u) {
    for (int32_t entry = rowptr[u]; entry < rowptr[u + 1]; ++entry) {
      distant += std::abs(u - col[entry]) > reach;
    }
  }
  return distant <= rowptr[nodes] / 32;
}

// The same square matrix with its nodes in a better order: node i of `out` is row_ids[i].
struct RenumberCall {
  Csr matrix;
  Structure out;
  int32_t* row_ids;
  BIFURDGL_FIELDS(matrix, out, row_ids)
};

// Returns false, and writes nothing of use, if the nodes' own order is good already.
inline bool renumber(const RenumberCall& call, const Launch& launch) {
  const int32_t *const rowptr = call.matrix.rowptr, *const col = call.matrix.col;
  const int32_t nodes = call.matrix.rows;
  if (is_local(rowptr, col, nodes)) return false;
  Interruption interruption(launch.interrupted);
  const Communities communities(rowptr, col, nodes, interruption);
  if (interruption.came_by(nodes)) return false;
  int32_t* const order = call.row_ids;
  communities.write_order(order);
  // Runs of equally long rows let the processor predict where each one ends.
  const auto length = [&](int32_t u) { return std::min(rowptr[u + 1] - rowptr[u], 32); };
  constexpr int64_t run = 256;
  for (int64_t first = 0; first < nodes; first += run) {
    std::stable_sort(order + first, order + std::min<int64_t>(first + run, nodes),
                     [&](int32_t a, int32_t b) { return length(a) < length(b); });
  }
  std::vector<int32_t> place(nodes);
  for (int32_t i = 0; i < nodes; ++i) place[order[i]] = i;
  // A row keeps the order of its entries, so its sum has the same bits in either numbering.
  int32_t written = call.out.rowptr[0] = 0;
  for (int32_t i = 0; i < nodes; ++i) {
    for (int32_t entry = rowptr[order[i]]; entry < rowptr[order[i] + 1]; ++entry, ++written) {
      call.out.col[written] = place[col[entry]];
      call.out.order[written] = entry;
    }
    call.out.rowptr[i + 1] = written;
  }
  return true;
}

}  // namespace bifurdgl::cpu
