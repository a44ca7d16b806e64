// Binds what writing and mapping a dataset need.
#include "binding_support.h"
#include "storage/key_sort.h"
#include "storage/lost_pages.h"

namespace ft {

void bind_storage(nb::module_& m) {
  m.def("report_lost_pages", &report_lost_pages);
  m.def(
      "sort_by_key",
      [](const std::vector<std::tuple<Vector<const uint64_t>, Ids>>& arrays, Vector<uint64_t> keys,
         Vector<int64_t> values) {
        std::vector<KeyedValues> pieces;
        for (const auto& [its_keys, its_values] : arrays) pieces.push_back({span_of(its_keys), span_of(its_values)});
        const nb::gil_scoped_release unlocked;
        sort_by_key(pieces, span_of(keys), span_of(values));
      },
      "pieces"_a.noconvert(), "keys"_a.noconvert(), "values"_a.noconvert());
}

}  // namespace ft
