nodes:
  customer: {}
  product: {file: products.csv, id_column: product_id}
edges:
  buys: {file: orders.csv, source: customer, target: product, time_column: date}
examples: {nodes: customer, file: churn.csv, time_column: date, label_column: churned}
split_times: [2024-09-01, 2024-11-01]
